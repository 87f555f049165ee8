-- Decide from when this node may grant. Every connection runs this before anything else.
--
-- KEYS[1]  the state hash
-- ARGV     identity  changes at every restart and promotion; empty where INFO is forbidden
--          uptime    ms that the process has run at least; -1 if that says nothing of its data
--          promoted  1 if the process may have taken over from another
--          guard     ms for which a node that may have forgotten leases grants nothing
--          known     the marker's birth time if the caller relied on one, else empty
-- Returns  the marker's birth time
local state = KEYS[1]
local identity, uptime, promoted = ARGV[1], tonumber(ARGV[2]), ARGV[3] == '1'
local guard, known = tonumber(ARGV[4]), ARGV[5]

local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local marker = redis.call('HMGET', state, 'identity', 'born', 'since', 'open')
local born, since, open = tonumber(marker[2]), tonumber(marker[3]), tonumber(marker[4])
local stored = marker[1] or ''

if not open or (identity ~= '' and stored ~= '' and identity ~= stored) then
  -- `since` is the moment from which the node has forgotten nothing. A promotion has no date.
  local undated = uptime < 0 or (promoted and open)
  born, since, open = now, undated and now or now - uptime, 0
end
if known ~= '' and tonumber(known) ~= born then
  -- The marker that the caller relied on is gone, and perhaps leases with it.
  since = math.max(since, born)
end
open = math.max(open, since + guard)
if identity == '' then identity = stored end

if open ~= tonumber(marker[4]) or identity ~= stored then
  -- Once a script has deleted something, Redis lets it write even when out of memory.
  redis.call('HDEL', state, 'open')
  redis.call('HSET', state, 'identity', identity, 'born', born, 'since', since, 'open', open)
end
return born
