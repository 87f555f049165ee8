-- The first half of claim.lua: find the `rival` claim. It runs ahead of the shared code, which a
-- flood of duplicates then never reaches.
local claim = redis.call('GET', KEYS[2]) or ''
local kind, their_due, their_nonce, their_id = string.match(claim, '^(.) (%d+) (%S+) (.*)$')
local rival = kind and their_id ~= ARGV[2] and their_id ~= ARGV[5] and their_nonce ~= ARGV[6]
    and kind .. ' ' .. their_nonce .. ' ' .. their_id
if rival and their_due == '0' then return rival end

