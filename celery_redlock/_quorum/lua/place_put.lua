-- Note that messages are about to be sent, have a known ticket, have reached a pool,
-- or are still held by one. A place that is copied from other nodes is no sign of its message.
--
-- ARGV     'sent', 'known', 'arrived', 'held' or 'copied'; then for each place: its sequence's key,
--          its id, its ticket, its JSON, ms until it is due, its route, and the place before it
-- Returns  1
local event = ARGV[1]
clock()
redis.call('HDEL', state, '')  -- lets the writes through when out of memory
for i = 2, #ARGV, 7 do
  local key, id, ticket, text, delay, route, before = unpack(ARGV, i, i + 6)
  local forgotten = is_older_than_the_server(ticket)
  local place = (event ~= 'held' or forgotten or read(id))
      and not (event == 'copied' and (read(id) or redis.call('ZSCORE', ended, 'copied ' .. id)))
      and put(key, id, ticket, text, delay, event == 'sent' and delay == '0')
  if event == 'known' and ticket + 0 > (redis.call('HGET', state, 'ticket') or 0) + 0 then
    redis.call('HSET', state, 'ticket', ticket)
  end
  if place and forgotten and before ~= '' then
    -- Each call brings back the one before it, which may still be in its queue.
    local nonce, their_ticket, their_text = string.match(before, '^(%S+) (%d+) (.*)$')
    local theirs = string.sub(id, 1, 16) .. nonce
    if not read(theirs) then put(key, theirs, their_ticket, their_text, 0) end
  end
  if place and event == 'arrived' then
    hasten(key, id, ticket, #ARGV > 8)
    local latest = string.match(redis.call('HGET', workers, 'route ' .. route) or '0', '%d+$')
    if place.sent > latest + 0 then
      redis.call('HSET', workers, 'route ' .. route, (now + 60000) .. ' ' .. place.sent)
      last_at_least(workers, 60000)
    end
  end
end
return 1
