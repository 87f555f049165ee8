-- Runs ahead of release.lua, with its arguments. The usual case is one key whose record has
-- only the owner's row, so that nobody waits.
if not KEYS[3] then
  local call, key = redis.call, KEYS[2]
  local record = call('HGET', KEYS[1], key)
  if not record then return 1 end
  local _, last = string.find(record, ARGV[1], 1, true)
  if last == #record - 1 and string.find(record, '\n', 1, true) == #record
      and call('GET', key) == ARGV[1] then
    call('DEL', key)
    call('HDEL', KEYS[1], key)
    return 1
  end
end

