-- Follow the tasks that have replaced a call, so that one whose worker has died shows.
--
-- KEYS[2]  a hash: "<worker> <task id>" -> ms by which the worker will say again that it has it
-- ARGV     nothing, to ask; or such a field, ms until it is said again or 0 if the worker has let the
--          task go, and ms for which the hash must last
-- Returns  1 if a worker has gone silent, else 0
clock()
if not ARGV[1] then
  local fields = redis.call('HSCAN', KEYS[2], 0, 'COUNT', 100000)[2]
  for i = 2, #fields, 2 do
    if fields[i] + 0 < now then return 1 end
  end
  return 0
end
redis.call('HDEL', KEYS[2], ARGV[1])  -- also lets the writes through when out of memory
if ARGV[2] ~= '0' then
  redis.call('HSET', KEYS[2], ARGV[1], now + ARGV[2])
  redis.call('PEXPIRE', KEYS[2], ARGV[3])
end
return 0
