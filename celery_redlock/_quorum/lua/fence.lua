-- Draw a fencing token, or confirm one, for a holder that this node knows.
--
-- KEYS[2..]  the lock keys
-- ARGV       the owner; the token to confirm, or 0 to draw one; how many nodes there are
-- Returns    the token, or 0 if the owner does not hold every key here, or it is too soon
local owner, token = ARGV[1], tonumber(ARGV[2])
local time = clock()
for i = 2, #KEYS do
  if not find(load(KEYS[i]), owner) then return 0 end
end
local fields = redis.call('HMGET', state, 'fence', 'open', 'remote')
local last = tonumber(fields[1] or 0)
if token == 0 then
  -- This node may have forgotten a token drawn from a clock that is ahead of its own: another
  -- node's, or that of the host which it has taken over from.
  local one_clock = ARGV[3] == '1' and fields[3] ~= '1'
  if not one_clock and tonumber(fields[2] or now + 1) > now then return 0 end
  -- The clock is a floor under a counter that a restart or a flush has set back.
  token = math.max(last + 1, time[1] * 1000000 + time[2])
end
if token > last then redis.call('HSET', state, 'fence', string.format('%.0f', token)) end
return token
