-- Say whether a call was revoked, or may have been purged.
--
-- ARGV     its task id; the node's time in ms when it was sent, or '' if it is running
-- Returns  1 if so, else 0
clock()
local purged = ARGV[2] ~= '' and redis.call('HGET', state, 'purged')
return (is_revoked(ARGV[1]) or (purged and purged + 0 >= ARGV[2] + 0)) and 1 or 0
