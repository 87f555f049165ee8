-- The first half of claim.lua: find the `rival` claim. It runs ahead of the shared code, which a
-- flood of duplicates then never reaches.
local claim = redis.call('GET', KEYS[2]) or ''
local kind, their_due, their_nonce, their_id = string.match(claim, '^(.) (%d+) (%S+) (.*)$')
local rival = kind and their_id ~= ARGV[2] and their_id ~= ARGV[5] and their_nonce ~= ARGV[6]
    and kind .. ' ' .. their_nonce .. ' ' .. their_id
-- A claim from before the server's birth may have ended since the snapshot that brought it back.
if rival and their_due ~= '0'
    and their_due + 0 < tonumber(redis.call('HGET', KEYS[1], 'born') or 0) then rival = false end
if rival and string.sub(their_due, 1, 1) == '0' then return rival end

