-- Pause a key, or resume it.
--
-- KEYS[2]    the lock key
-- KEYS[3..]  the keys of its rates, whose waiters are to hear of a resume
-- ARGV       nothing to resume; else an owner that says who pauses, and for how many ms or ''
-- Returns    1 if it was paused before, else 0
clock()
local rows, deadline = load(KEYS[2]), ARGV[1] and now + (tonumber(ARGV[2]) or FOR_EVER)
local old, index = pause_in(rows)
-- Of two pauses the longer stands.
if old and deadline and old.deadline + 0 >= deadline then return 1 end
if old then table.remove(rows, index) end
if deadline then
  rows[#rows + 1] = {kind = 'z', deadline = deadline, since = now, slot = SHARED, limit = 1,
                     owner = ARGV[1]}
end
redis.call('HDEL', state, KEYS[2])  -- lets the write through when out of memory
for i = 2, #KEYS do
  rows = i == 2 and rows or load(KEYS[i])
  offer(KEYS[i], rows)
  save(KEYS[i], rows)
end
return old and 1 or 0
