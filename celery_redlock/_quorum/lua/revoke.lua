-- Tell holders to stop. Each keeps its row and its deadline, so nobody else is let in until it
-- releases or its lease runs out; but no renewal counts here any more.
--
-- KEYS[2]  the lock key
-- ARGV     the random part of each owner
-- Returns  1
clock()
local rows, named = load(KEYS[2]), {}
for _, id in ipairs(ARGV) do named[string.sub(id, 1, 12)] = true end  -- a workflow with its steps
for index = #rows, 1, -1 do
  if named[string.sub(rows[index].owner, 1, 12)] then
    if rows[index].kind == 'k' then table.remove(rows, index) else rows[index].kind = 'x' end
  end
end
offer(KEYS[2], rows)
redis.call('HDEL', state, KEYS[2])  -- lets the write through when out of memory
save(KEYS[2], rows)
return 1
