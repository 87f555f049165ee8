-- Make these tasks' entries due now.
--
-- ARGV     task ids
-- Returns  how many of them rest here
local found = 0
for _, id in ipairs(redis.call('HMGET', tasks, unpack(ARGV))) do
  if id and redis.call('ZSCORE', waiting, id) then
    redis.call('ZADD', timers, now, id)
    found = found + 1
  end
end
return found
