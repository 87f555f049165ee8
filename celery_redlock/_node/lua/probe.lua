-- Try each command that the library's scripts use, on a key that is gone again afterwards.
--
-- KEYS[1]  the state hash, which is only read
-- KEYS[2]  the scratch key
-- ARGV     a channel that nobody listens to
-- Returns  {ms for which the marker's restart guard still holds, 1 if there is a marker,
--           1 if it tells of remote clients, {command, its error}...}
local state, scratch, found = KEYS[1], KEYS[2], {0, 0, 0}

local function try(...)
  local reply = redis.pcall(...)
  if type(reply) == 'table' and reply.err then
    found[#found + 1] = {(...), reply.err}
    return nil
  end
  return reply
end

local time, open = try('TIME'), try('HGET', state, 'open')
if time and open then found[1] = open - time[1] * 1000 - math.floor(time[2] / 1000) end
if open then found[2], found[3] = 1, try('HGET', state, 'remote') == '1' and 1 or 0 end

-- This write comes first: a node that is out of memory refuses only a script's first write.
try('HSET', scratch, 'field', '')
try('HMGET', scratch, 'field')
try('HSCAN', scratch, 0)
try('PEXPIRE', scratch, 1)
try('HDEL', scratch, 'field')
try('SET', scratch, '', 'PX', 1)
try('EXISTS', scratch)
try('PTTL', scratch)
try('DEL', scratch)
try('GET', scratch)
try('PUBLISH', ARGV[1], '')
return found
