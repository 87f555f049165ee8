-- Reserve each periodic entry that no other beat has reserved, and report its last run.
--
-- KEYS[1]    the state hash
-- KEYS[2..]  the entries: "<last run in µs, or 0> <reserved until in ms, or 0> <owner or nothing>"
-- ARGV       the owner, ms to reserve for, ms for an entry to live
-- Returns    {the marker's birth time, ms for which the restart guard still holds,
--             a character for each entry: y reserved, n not, the last runs joined by spaces}
local owner, reserves_for, lasts = ARGV[1], tonumber(ARGV[2]), ARGV[3]
local marker = redis.call('HMGET', KEYS[1], 'born', 'open')
if not marker[2] then return redis.error_reply('FLUSHED the marker is gone') end
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local guard = math.max(marker[2] - now, 0)

local mine, verdicts, runs = string.format(' %.0f %s', now + reserves_for, owner), {}, {}
for i = 2, #KEYS do
  local last, deadline, reserver =
      string.match(redis.call('GET', KEYS[i]) or '0 0 ', '^(%d+) (%d+) (.*)$')
  local free = guard == 0 and (reserver == owner or tonumber(deadline) < now)
  if free then redis.call('SET', KEYS[i], last .. mine, 'PX', lasts) end
  verdicts[i - 1], runs[i - 1] = free and 'y' or 'n', last
end
return {marker[1], guard, table.concat(verdicts), table.concat(runs, ' ')}
