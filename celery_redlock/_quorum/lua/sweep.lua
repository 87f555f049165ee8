-- Remove the records that dead holders and waiters left, a page at a time.
-- The cursor is stored, so all clients share one walk.
--
-- Returns  how many records it removed
clock()
local page = redis.call('HSCAN', state, redis.call('HGET', state, 'cursor') or 0, 'COUNT', 200)
local fields, removed = page[2], 0
for i = 1, #fields, 2 do
  if string.sub(fields[i + 1], -1) == '\n' and not parse(fields[i + 1])[1] then
    removed = removed + redis.call('HDEL', state, fields[i])
  end
end
redis.call('HDEL', state, 'cursor')
if page[1] ~= '0' then redis.call('HSET', state, 'cursor', page[1]) end
return removed
