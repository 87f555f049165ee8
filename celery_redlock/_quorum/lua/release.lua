-- Remove a holder or a waiter, and pass each key on to the next in line.
--
-- KEYS[2..]  the lock keys
-- ARGV       the owner, or the waiter's place
-- Returns    1
local owner = ARGV[1]
clock()
for i = 2, #KEYS do
  local key = KEYS[i]
  local entries = load(key)
  local mine, index = find(entries, owner)
  if mine then
    unset(key, mine)
    table.remove(entries, index)
    -- Once a script has deleted something, Redis lets it write even when out of memory.
    redis.call('HDEL', state, key)
    if entries[1] then
      offer(key, entries)
      save(key, entries)
    end
  end
end
return 1
