-- Record that some calls will not do their work, so that no other gives way to them.
--
-- ARGV     1 if calls that are not named have left the queues too, else 0; a random number;
--          then task ids
-- Returns  1
clock()
if ARGV[1] == '1' then
  redis.call('HDEL', state, 'purged')  -- lets the write through when out of memory
  redis.call('HSET', state, 'purged', now)
end
if not ARGV[3] then return 1 end
-- Each call looks at more old ids than it adds new ones, which bounds the hash.
local page = redis.call('HSCAN', KEYS[2], ARGV[2], 'COUNT', 4 * #ARGV)[2]
for i = 1, #page, 2 do
  if page[i + 1] + REMEMBERED_MS < now then redis.call('HDEL', KEYS[2], page[i]) end
end
redis.call('HDEL', KEYS[2], ARGV[3])
for i = 3, #ARGV do redis.call('HSET', KEYS[2], ARGV[i], now) end
redis.call('PEXPIRE', KEYS[2], REMEMBERED_MS)
return 1
