-- Sum up some of a workflow's places, and its slots, so that this node's copy can be compared with
-- the others'.
--
-- KEYS[7..]  the lock keys
-- ARGV       the sequence's digest; how many places; the bound that they come after; the owner
-- Returns    {a digest of them, the bound of the last or '~' if there are no more}
clock()
local own = read(ARGV[1] .. '!')
if own then
  redis.call('HDEL', state, '')  -- lets the write through when out of memory
  own.sent = now
  write(ARGV[1] .. '!', own)
end
local parts = members(ARGV[1], ARGV[2], ARGV[3])
local last = parts[ARGV[2] + 0]
for i = 7, #KEYS do
  local row = find(load(KEYS[i]), ARGV[4])
  parts[#parts + 1] = row and row.slot or '-'
end
return {redis.sha1hex(table.concat(parts, ' ')), last and string.sub(last, 17) or '~'}
