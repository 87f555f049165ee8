-- Remove a holder or a waiter, and pass each key on to the next in line.
--
-- KEYS[2..]  the lock keys
-- ARGV       the owner, or the waiter's place; then perhaps the place that the owner had, which
--            stays in line on a node that was outvoted
-- Returns    1
clock()
for i = 2, #KEYS do
  local key = KEYS[i]
  local entries = load(key)
  local before = #entries
  for _, owner in ipairs(ARGV) do
    local mine, index = find(entries, owner)
    if mine then
      unset(key, mine)
      table.remove(entries, index)
    end
  end
  if #entries < before then
    -- Once a script has deleted something, Redis lets it write even when out of memory.
    redis.call('HDEL', state, key)
    if entries[1] then
      offer(key, entries)
      save(key, entries)
    end
  end
end
return 1
