-- Say whether the restart guard holds, or is about to because the marker is gone.
--
-- Returns  1 if so, else 0
local open = tonumber(redis.call('HGET', state, 'open'))
clock()
return (not open or open > now) and 1 or 0
