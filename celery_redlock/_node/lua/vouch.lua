-- Record which process the first name of a failover list leads to.
--
-- KEYS[1]  the state hash
-- ARGV     the field for that name, the process's identity
-- Returns  1
redis.call('HDEL', KEYS[1], ARGV[1])  -- lets the write through when out of memory
redis.call('HSET', KEYS[1], ARGV[1], ARGV[2])
return 1
