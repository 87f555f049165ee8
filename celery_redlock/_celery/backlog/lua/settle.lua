-- Say what has become of a taken entry.
--
-- ARGV     its id; the digest of the key that it was taken for; then one of
--          'kept'                           its worker keeps it, and the key's next may be taken
--          'back', ms until it is due or '' it rests again; perhaps with a new description, as in `add`
--          'gone', its task id, its queue, the nonces of its places: it is over
-- Returns  the key's row in `keys`, or ''
local id, outcome = ARGV[1], ARGV[3]
if outcome == 'back' then
  redis.call('ZREM', taken, id)  -- first: it lets the writes through when out of memory
  if ARGV[5] and parse(id) then redis.call('HSET', entries, id, '0 ' .. ARGV[5]) end
  set_due(id, ARGV[4])
  rest(id)
elseif outcome == 'gone' and redis.call('HDEL', entries, id) == 1 then
  for _, set in ipairs({taken, timers, claims}) do redis.call('ZREM', set, id) end
  if redis.call('ZREM', waiting, id) == 1 then regroup(id) end  -- it had lapsed
  local function forget(name)
    if redis.call('HGET', tasks, name) == id then redis.call('HDEL', tasks, name) end
  end
  forget(ARGV[4])
  for nonce in string.gmatch(ARGV[6], '%S+') do forget('\n' .. nonce) end
  if redis.call('HDEL', messages, id) == 0 then
    local side = string.sub(id, -3)
    local count, run = string.match(redis.call('HGET', sides, side) or '1 ', '^(%d+) (.*)$')
    if count == '1' then
      redis.call('HDEL', sides, side)
    else
      redis.call('HSET', sides, side, (count - 1) .. ' ' .. run)
    end
  end
  if redis.call('EXISTS', entries) == 0 then redis.call('HDEL', queues, ARGV[5]) end
end
stop_trying(id)
return redis.call('HGET', keys, ARGV[2]) or ''
