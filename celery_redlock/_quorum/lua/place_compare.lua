-- Sum up a workflow's places and slots, so that this node's copy can be compared with the others'.
--
-- KEYS[7..]  the lock keys
-- ARGV       the sequence's digest; how many places; the workflow's owner
-- Returns    a digest of them
clock()
local own = read(ARGV[1] .. '!')
if own then
  redis.call('HDEL', state, '')  -- lets the write through when out of memory
  own.sent = now
  write(ARGV[1] .. '!', own)
end
local parts = members(ARGV[1], ARGV[2])
for i = 7, #KEYS do
  local row = find(load(KEYS[i]), ARGV[3])
  parts[#parts + 1] = row and row.slot or '-'
end
return redis.sha1hex(table.concat(parts, ' '))
