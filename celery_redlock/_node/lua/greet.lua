-- Decide from when this node may grant. Every connection runs this before anything else.
-- A greeting can lengthen the guard, and never shortens it.
--
-- KEYS[1]  the state hash
-- ARGV     identity  changes at every restart and promotion, if the server gives one
--          uptime    ms for which the process has forgotten nothing; -1 if there is no telling
--          promoted  1 if the process may have taken over from another
--          remote    1 unless the server shows that all its clients are on its own host
--          short, long  ms of the guard without remote clients, and with them
--          notice    ms that local clients need to learn of the first remote one
--          known     the marker's birth time if the caller relied on one, else empty
--          doubted   the birth time of a marker that may be another process's, else empty
--          swaps     how often the server has swapped databases
-- Returns  {the marker's birth time, 1 if the node has remote clients}
local state = KEYS[1]
local identity, uptime, promoted = ARGV[1], tonumber(ARGV[2]), ARGV[3] == '1'
local short, long, notice = tonumber(ARGV[5]), tonumber(ARGV[6]), tonumber(ARGV[7])
local known, doubted, swaps = ARGV[8], ARGV[9], ARGV[10]

local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local marker = redis.call('HMGET', state, 'identity', 'born', 'since', 'open', 'remote', 'swaps')
local born, since, open = tonumber(marker[2]), tonumber(marker[3]), tonumber(marker[4])
local stored, remote = marker[1] or '', (ARGV[4] == '1' or marker[5] == '1') and '1' or '0'

-- `since` is the moment from which the node has forgotten nothing.
if open and (tonumber(doubted) == born or (marker[6] or swaps) ~= swaps) then
  born, since = math.max(now, born + 1), now
elseif not open or (identity ~= '' and stored ~= '' and identity ~= stored) then
  local undated = uptime < 0 or (promoted and open)  -- a promotion has no date
  born, since, open = now, undated and now or now - uptime, 0
elseif remote == '1' and marker[5] == '0' then
  open = math.max(open, now + notice)
end
if known ~= '' and tonumber(known) ~= born then
  -- The marker that the caller relied on is gone, and perhaps leases with it.
  since = math.max(since, born)
end
open = math.max(open, since + (remote == '1' and long or short))
if identity == '' then identity = stored end

if open ~= tonumber(marker[4]) or born ~= tonumber(marker[2]) or identity ~= stored
    or remote ~= marker[5] or swaps ~= marker[6] then
  -- Once a script has deleted something, Redis lets it write even when out of memory.
  redis.call('HDEL', state, 'open')
  redis.call('HSET', state, 'identity', identity, 'born', born, 'since', since, 'open', open,
             'remote', remote, 'swaps', swaps)
end
return {born, tonumber(remote)}
