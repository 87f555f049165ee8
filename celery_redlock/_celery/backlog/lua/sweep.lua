-- Renew a worker's taken entries, put back those of dead workers, and report what is due.
--
-- ARGV     ms for which a renewal lasts; ms until a claim is to be prolonged again; the ids to renew
-- Returns  {ms until an entry is due or -1, {JSON of each entry whose claim is to be prolonged},
--           {row in `keys` of each entry that was put back}}
if redis.call('EXISTS', entries) == 0 then return {-1, {}, {}} end
redis.call('ZREM', taken, '')  -- lets the writes through when out of memory
for i = 3, #ARGV do redis.call('ZADD', taken, 'XX', now + ARGV[1], ARGV[i]) end
local claimed, rows = {}, {}
for _, id in ipairs(redis.call('ZRANGEBYSCORE', taken, '-inf', now, 'LIMIT', 0, 200)) do
  rows[#rows + 1] = redis.call('HGET', keys, rest(id) or '') or nil
end
for i, id in ipairs(redis.call('ZRANGEBYSCORE', claims, '-inf', now, 'LIMIT', 0, 500)) do
  redis.call('ZADD', claims, now + ARGV[2], id)
  claimed[i] = select(3, parse(id))
end
local due = redis.call('ZRANGE', timers, 0, 0, 'WITHSCORES')[2]
return {due and math.max(due - now, 0) or -1, claimed, rows}
