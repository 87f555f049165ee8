-- Remove a holder or a waiter, and pass each key on to the next in line.
--
-- KEYS[2..]  the lock keys
-- ARGV       the owner, or the waiter's place; then perhaps the place that the owner had, which
--            stays in line on a node that was outvoted
-- Returns    1
clock()
for i = 2, #KEYS do
  local key = KEYS[i]
  local rows = load(key)
  local before = #rows
  for n, owner in ipairs(ARGV) do
    local mine, index = find(rows, owner)
    if mine and (n == 1 or not is_backlog(owner)) then
      unset(key, mine)
      table.remove(rows, index)
    end
  end
  if #rows < before then
    -- Once a script has deleted something, Redis lets it write even when out of memory.
    redis.call('HDEL', state, key)
    if rows[1] then
      offer(key, rows)
      save(key, rows)
    end
  end
end
return 1
