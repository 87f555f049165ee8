-- Tell holders to stop. Each keeps its row and its deadline, so nobody else is let in until it
-- releases or its lease runs out; but no renewal counts here any more.
--
-- KEYS[2]  the lock key
-- ARGV     the random part of each owner
-- Returns  1
clock()
local rows, named = load(KEYS[2]), {}
for _, id in ipairs(ARGV) do named[id] = true end
for _, row in ipairs(rows) do
  if named[string.match(row.owner, '^%S+')] then row.kind = 'x' end
end
redis.call('HDEL', state, KEYS[2])  -- lets the write through when out of memory
save(KEYS[2], rows)
return 1
