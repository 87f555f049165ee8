-- Record the ids of a replacement's tasks, so that a revoke counts before its task is sent.
--
-- KEYS[1]  the hash of those ids
-- ARGV     ms for which it must last, then the ids
-- Returns  1
redis.call('HDEL', KEYS[1], '')  -- lets the writes through when out of memory
for i = 2, #ARGV do redis.call('HSET', KEYS[1], ARGV[i], '') end
redis.call('PEXPIRE', KEYS[1], ARGV[1])
return 1
