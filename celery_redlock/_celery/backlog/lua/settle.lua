-- Say what has become of a taken entry.
--
-- ARGV     its id; then one of
--          'kept'                           its worker keeps it, and the key's next may be taken
--          'back', ms until it is due or '' it rests again
--          'gone', its task id, its queue   it is over
-- Returns  the key's row in `keys`, or ''
local id = ARGV[1]
if ARGV[2] == 'back' then
  redis.call('ZREM', taken, id)  -- first: it lets the writes through when out of memory
  set_due(id, ARGV[3])
  rest(id)
elseif ARGV[2] == 'gone' and redis.call('HDEL', entries, id) == 1 then
  for _, set in ipairs({taken, timers, claims}) do redis.call('ZREM', set, id) end
  if redis.call('ZREM', waiting, id) == 1 then recount(id) end  -- it had lapsed
  if redis.call('HGET', tasks, ARGV[3]) == id then redis.call('HDEL', tasks, ARGV[3]) end
  if redis.call('HDEL', messages, id) == 0 then
    local side = string.sub(id, -3)
    local count, run = string.match(redis.call('HGET', sides, side) or '1 ', '^(%d+) (.*)$')
    if count == '1' then
      redis.call('HDEL', sides, side)
    else
      redis.call('HSET', sides, side, (count - 1) .. ' ' .. run)
    end
  end
  if redis.call('EXISTS', entries) == 0 then redis.call('HDEL', queues, ARGV[4]) end
end
stop_trying(id)
return redis.call('HGET', keys, string.sub(id, 1, 16)) or ''
