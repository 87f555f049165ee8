-- Follow the messages of the tasks that have replaced a call, so that the loss of one shows.
--
-- KEYS[3]  a hash: the message, as "<task id>:<retries>:<replacements>", -> "<ms by which it must be
--          heard of again> <where it is>". That is a worker's name, "-" for out of sight, or in a
--          queue the JSON [exchange, routing key, message]
-- KEYS[4]  a hash of the ids of its tasks, also of those that are not sent yet
-- ARGV     the message; where it is; ms until it is heard of again, or 0 if it has ended there; ms for
--          which the hash must last. Or, to ask, only the ms within which one in a queue must be due
-- Returns  if asked, 1 if there is no message or one is overdue or revoked, else {where those are}
clock()
if not ARGV[2] then
  local fields, unfetched = redis.call('HSCAN', KEYS[3], 0, 'COUNT', 100000)[2], {}
  for i = 2, #fields, 2 do
    local due, where = string.match(fields[i], '^(%d+) (.*)$')
    if due + 0 < now or is_revoked(string.match(fields[i - 1], '^(.*):.*:')) then return 1 end
    if string.sub(where, 1, 1) == '[' and due - now < ARGV[1] + 0 then
      unfetched[#unfetched + 1] = where
    end
  end
  local ids = redis.call('HSCAN', KEYS[4], 0, 'COUNT', 100000)[2]
  for i = 1, #ids, 2 do
    if is_revoked(ids[i]) then return 1 end
  end
  return fields[1] and unfetched or 1
end
if ARGV[3] ~= '0' then
  redis.call('HDEL', KEYS[3], ARGV[1])  -- lets the writes through when out of memory
  redis.call('HSET', KEYS[3], ARGV[1], string.format('%.0f ', now + ARGV[3]) .. ARGV[2])
  redis.call('PEXPIRE', KEYS[3], ARGV[4])
  redis.call('PEXPIRE', KEYS[4], ARGV[4])
elseif string.match(redis.call('HGET', KEYS[3], ARGV[1]) or '', ' (.*)$') == ARGV[2] then
  redis.call('HDEL', KEYS[3], ARGV[1])
  if redis.call('EXISTS', KEYS[3]) == 0 then redis.call('DEL', KEYS[4]) end
end
return 0
