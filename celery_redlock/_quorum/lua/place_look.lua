-- Read the first places of a sequence, and what the workers have reported.
--
-- ARGV     the sequence's digest; how many places
-- Returns  {{{nonce, ticket, ms since it was due, ms since it was seen, JSON}...},
--           {{field, ms since its moment, ms for which it is kept, JSON}...}}
clock()
local found, reports = {}, {}
for i, each in ipairs(members(ARGV[1], ARGV[2])) do
  local place = read(id_of(each))
  found[i] = {string.sub(each, 33), place.ticket, now - place.due, now - place.seen, place.text}
end
local fields = redis.call('HGETALL', workers)
for i = 1, #fields, 2 do
  local lasts, moment, queues = string.match(fields[i + 1], '^(%d+) (%d+) ?(.*)$')
  if lasts + 0 < now then
    redis.call('HDEL', workers, fields[i])
    if queues ~= '' then note_return('HSET') end
  else
    reports[#reports + 1] = {fields[i], now - moment, lasts - now, queues}
  end
end
return {found, reports}
