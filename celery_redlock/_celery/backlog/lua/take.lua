-- Take a key's first entry, or the one that is most overdue.
--
-- Only one of a key's entries is on its way to the lock at a time, so that they start in order.
--
-- ARGV     the key's digest, or '' for an entry that is due; ms for which it is taken;
--          ms for which it keeps the key's others back, or 0 to take it beside one that does
-- Returns  {id, JSON, the message or ''}; or {'busy'} or {'none'}
local digest, id = ARGV[1]
if digest == '' then
  id = redis.call('ZRANGEBYSCORE', timers, '-inf', now, 'LIMIT', 0, 1)[1]
else
  local busy_until = string.match(redis.call('HGET', trying, digest) or '0', '^%d+')
  if ARGV[3] ~= '0' and busy_until + 0 > now then return {'busy'} end
  local front = first(fronts, digest)
  id = front and first(waiting, string.sub(front, -16))
end
if not id then return {'none'} end
if searcher_of(string.sub(id, -3)) then return {'busy'} end
redis.call('ZREM', waiting, id)  -- first: it lets the writes through when out of memory
redis.call('ZREM', timers, id)
redis.call('ZADD', taken, now + ARGV[2], id)
if ARGV[3] ~= '0' then
  redis.call('HSET', trying, digest, string.format('%.0f %s', now + ARGV[3], id), id, digest)
end
regroup(id, digest ~= '')
local _, _, described = parse(id)
return {id, described, redis.call('HGET', messages, id) or ''}
