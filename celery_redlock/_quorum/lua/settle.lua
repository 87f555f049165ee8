-- Confirm, prolong or end a claim, if it is still the caller's.
--
-- KEYS[1]  the claim
-- ARGV     its nonce; its new kind, or '' to end it; ms to live
-- Returns  1 if the claim was the caller's, else 0
local value = redis.call('GET', KEYS[1])
if not value or string.match(value, '^. %d+ (%S+)') ~= ARGV[1] then return 0 end
if ARGV[2] == '' then
  redis.call('DEL', KEYS[1])
else
  redis.call('SET', KEYS[1], ARGV[2] .. string.sub(value, 2), 'PX', ARGV[3])
end
return 1
