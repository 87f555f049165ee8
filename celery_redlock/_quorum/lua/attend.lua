-- Follow the messages of the tasks that have replaced a call, so that the loss of one shows.
--
-- KEYS[2]  a hash: "<worker> <task id>" -> ms by which the worker will say again that it has it;
--          the JSON [exchange, routing key, task id] -> ms by which a worker will have fetched it;
--          "- <task id>" -> the same for one that is out of sight
-- ARGV     such a field; ms until it is said again, or 0 to remove it; ms for which the hash must
--          last. Or, to ask, only the ms within which a field of the second kind must end
-- Returns  if asked, 1 if there is no field or one has run out, else {those fields}
clock()
if not ARGV[2] then
  local fields, unfetched = redis.call('HSCAN', KEYS[2], 0, 'COUNT', 100000)[2], {}
  for i = 1, #fields, 2 do
    local left = fields[i + 1] - now
    if left < 0 then return 1 end
    if string.sub(fields[i], 1, 1) == '[' and left < ARGV[1] + 0 then
      unfetched[#unfetched + 1] = fields[i]
    end
  end
  return fields[1] and unfetched or 1
end
redis.call('HDEL', KEYS[2], ARGV[1])  -- also lets the writes through when out of memory
if ARGV[2] ~= '0' then
  redis.call('HSET', KEYS[2], ARGV[1], now + ARGV[2])
  redis.call('PEXPIRE', KEYS[2], ARGV[3])
end
return 0
