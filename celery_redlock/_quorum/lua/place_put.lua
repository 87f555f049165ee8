-- Note that messages are about to be sent, have reached a worker, or are still held by one.
--
-- ARGV     'sent', 'arrived' or 'held'; then for each place: its sequence's key, its id, its ticket,
--          its JSON, ms until it is due, its route, and the place before it as `place_take` gave it
-- Returns  1
local event = ARGV[1]
clock()
redis.call('HDEL', state, '')  -- lets the writes through when out of memory
for i = 2, #ARGV, 7 do
  local key, id, ticket, text, delay, route, before = unpack(ARGV, i, i + 6)
  local forgotten = is_older_than_the_server(ticket)
  local place = (event ~= 'held' or forgotten or read(id)) and put(key, id, ticket, text, delay)
  if event == 'sent' and ticket + 0 > (redis.call('HGET', state, 'ticket') or 0) + 0 then
    redis.call('HSET', state, 'ticket', ticket)
  end
  if place and forgotten and before ~= '' then
    -- Each call brings back the one before it, which may still be in its queue.
    local nonce, their_ticket, their_text = string.match(before, '^(%S+) (%d+) (.*)$')
    local theirs = string.sub(id, 1, 16) .. nonce
    if not read(theirs) then put(key, theirs, their_ticket, their_text, 0) end
  end
  if place and event == 'arrived' then
    if members(id, 1)[1] ~= member(id, ticket) then check_in(key, id, QUIET_MS, true) end
    local latest = string.match(redis.call('HGET', workers, 'route ' .. route) or '0', '%d+$')
    if place.due > latest + 0 and place.due <= now and not forgotten then
      redis.call('HSET', workers, 'route ' .. route, (now + 60000) .. ' ' .. place.due)
      last_at_least(workers, 60000)
    end
  end
end
return 1
