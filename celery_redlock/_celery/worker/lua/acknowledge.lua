-- Acknowledge a message as kombu's Redis transport does.
--
-- KEYS     kombu's hash of unacknowledged messages, and its index of them by time
-- ARGV     the delivery tag
-- Returns  1 if the message was there, else 0
redis.call('ZREM', KEYS[2], ARGV[1])
return redis.call('HDEL', KEYS[1], ARGV[1])
