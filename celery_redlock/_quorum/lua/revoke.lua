-- Tell holders to stop. Each keeps its entry and its deadline, so nobody else is let in until it
-- releases or its lease runs out; but no renewal counts here any more.
--
-- KEYS[2]  the lock key
-- ARGV     the random part of each owner
-- Returns  1
clock()
local entries, named = load(KEYS[2]), {}
for _, id in ipairs(ARGV) do named[id] = true end
for _, entry in ipairs(entries) do
  if named[string.match(entry.owner, '^%S+')] then entry.kind = 'x' end
end
redis.call('HDEL', state, KEYS[2])  -- lets the write through when out of memory
save(KEYS[2], entries)
return 1
