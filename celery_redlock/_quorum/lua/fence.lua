-- Draw a fencing token, or confirm one, for a holder that this node knows.
--
-- KEYS[2..]  the lock keys
-- ARGV       the owner; the token to confirm, or 0 to draw one
-- Returns    the token, or 0 if the owner does not hold every key here
local owner, token = ARGV[1], tonumber(ARGV[2])
local time = clock()
for i = 2, #KEYS do
  if not find(load(KEYS[i]), owner) then return 0 end
end
local last = tonumber(redis.call('HGET', state, 'fence') or 0)
if token == 0 then
  -- The clock is a floor under a counter that a restart or a flush has set back.
  token = math.max(last + 1, time[1] * 1000000 + time[2])
end
if token > last then redis.call('HSET', state, 'fence', string.format('%.0f', token)) end
return token
