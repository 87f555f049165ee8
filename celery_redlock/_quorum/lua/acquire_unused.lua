-- Runs ahead of acquire.lua, with its arguments. One key with no record is the usual case, and
-- needs none of the code that follows. The row written here is described in records.lua.
if not KEYS[3] and ARGV[4] == '0' then
  local call, key, owner = redis.call, KEYS[2], ARGV[1]
  local fields = call('HMGET', KEYS[1], 'open', key)
  if fields[1] and not fields[2] then
    local time = call('TIME')
    local now = time[1] * 1000 + math.floor(time[2] / 1000)
    if tonumber(fields[1]) <= now and call('SET', key, owner, 'NX', 'PX', ARGV[5]) then
      local times = string.format('h %d %d 0 ', now + ARGV[5], now)
      call('HSET', KEYS[1], key, times .. ARGV[3] .. ' ' .. owner .. '\n')
      return 1
    end
  end
end

