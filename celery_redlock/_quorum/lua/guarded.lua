-- Say whether the restart guard holds, or is about to because the marker is gone.
--
-- KEYS[1]  the state hash
-- Returns  1 if so, else 0
local open = tonumber(redis.call('HGET', KEYS[1], 'open'))
local time = redis.call('TIME')
return (not open or open > time[1] * 1000 + time[2] / 1000) and 1 or 0
