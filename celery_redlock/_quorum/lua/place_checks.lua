-- Hear from a worker, and name the sequences whose first place it should look for.
--
-- ARGV     its name; ms for which to wait for it if it goes silent, or 0 as it leaves; how many ms
--          ago it had read all that its queues had sent it; the JSON of those queues; ms after
--          which a workflow is named anyway, so that the nodes' copies are compared, or 0; ms for
--          which a place that holds nobody back is left alone
-- Returns  {the sequences' keys}
clock()
redis.call('HDEL', workers, 'worker ' .. ARGV[1])  -- also lets the writes through when out of memory
-- The hash expires once all workers are gone, and with it the news of their leaving.
redis.call('HSETNX', workers, 'returned', (now + DAY_MS) .. ' ' .. now)
redis.call('HSET', workers, ARGV[2] == '0' and 'left ' .. ARGV[4] or 'worker ' .. ARGV[1],
           table.concat({now + ARGV[2], now - ARGV[3], ARGV[4]}, ' '))
last_at_least(workers, math.max(ARGV[2], 60000))
if ARGV[2] == '0' then
  reports()
  return {}
end

local found, compare_ms = {}, ARGV[5] + 0
for _, name in ipairs(redis.call('ZRANGEBYSCORE', checks, '-inf', now, 'LIMIT', 0, 200)) do
  local key, first = string.sub(name, 17), members(name, 2)
  local is_order = kind_of(key) == 'order'
  local place = read(id_of(is_order and first[1] or first[#first]))
  local quiet = now - math.max(place.due, place.seen)
  local own = compare_ms > 0 and not is_order and read(string.sub(name, 1, 16) .. '!')
  -- One that holds nobody back can wait, unless a restart may have brought it back after its end.
  if is_order and #load(key) < 2 and quiet < ARGV[6] + 0
      and not is_older_than_the_server(place.ticket)
      and not redis.call('ZSCORE', ended, 'awaited ' .. id_of(first[1])) then
    check_in(key, name, ARGV[6] + 0)
  elseif quiet < QUIET_MS and not (own and now - math.max(own.due, own.sent) >= compare_ms) then
    check_in(key, name, math.max(math.min(QUIET_MS - quiet, own and compare_ms or math.huge), 1000))
  else
    -- It stays due until a worker judges it, but behind the others: perhaps none can.
    check_in(key, name, 0)
    found[#found + 1] = key
  end
end
return found
