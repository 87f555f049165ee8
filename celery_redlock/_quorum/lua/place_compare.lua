-- Sum up a workflow's places, so that this node's copy can be compared with the others'.
--
-- ARGV     the sequence's digest; how many places
-- Returns  a digest of them
clock()
local own = read(ARGV[1] .. '!')
if own then
  redis.call('HDEL', state, '')  -- lets the write through when out of memory
  own.sent = now
  write(ARGV[1] .. '!', own)
end
return redis.sha1hex(table.concat(members(ARGV[1], ARGV[2])))
