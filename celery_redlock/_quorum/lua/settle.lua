-- Confirm, prolong or end a claim, if it is still the caller's.
--
-- KEYS[1]  the pointer from a task id to its claim, by which a revoke finds it
-- KEYS[2]  the claim; if it is not given, the one that the pointer names
-- ARGV     the claim's nonce, or '' with no KEYS[2]; its new kind, or '' to end it; ms to live
-- Returns  1 if the claim was the caller's, else 0
local pointer, nonce, kind = KEYS[1], ARGV[1], ARGV[2]
local pointed_nonce, pointed = string.match(redis.call('GET', pointer) or '', '^(%S+) (.*)$')
local claim = KEYS[2]
if not claim then claim, nonce = pointed, pointed_nonce end
if not claim then return 0 end

if kind == '' and pointed_nonce == nonce then redis.call('DEL', pointer) end
local value = redis.call('GET', claim)
if not value or string.match(value, '^. %d+ (%S+)') ~= nonce then return 0 end
if kind == '' then
  redis.call('DEL', claim)
else
  redis.call('SET', claim, kind .. string.sub(value, 2), 'PX', ARGV[3])
  redis.call('SET', pointer, nonce .. ' ' .. claim, 'PX', ARGV[3])
end
return 1
