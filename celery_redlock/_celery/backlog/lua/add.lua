-- Add an entry. One whose message is still to be published is added as taken.
--
-- ARGV     the queue; the id, perhaps without its side queue; "<limit> <JSON>\n<digest><key>";
--          the task id;
--          ms until it is due, or ''; ms until its claim is to be prolonged, or '';
--          the message, or ''; ms for which it is taken, or ''; how many side queues there are;
--          the nonces of its places
-- Returns  the id
local id = ARGV[2]
local run = string.sub(id, 1, 19)

-- A group goes on in the side queue that it was the last to use. Otherwise it takes the shortest.
-- So no message lies behind a long backlog of another key while there is a short one to be had.
-- One that goes before many of its own must not lie behind them.
local early = redis.call('ZLEXCOUNT', waiting, '(' .. id, '(' .. run .. '~') > 100
local function choose_side()
  local last = redis.call('ZREVRANGEBYLEX', waiting, '(' .. run .. '~', '[' .. run, 'LIMIT', 0, 1)[1]
  if last and not early
      and string.sub(redis.call('HGET', sides, string.sub(last, -3)) or '', -19) == run then
    return string.sub(last, -3)
  end
  local names, best, least = {}, nil, math.huge
  for i = 1, ARGV[9] do names[i] = string.format('%03d', i - 1) end
  for i, side in ipairs(redis.call('HMGET', sides, unpack(names))) do
    local count, owner = string.match(side or '0 ', '^(%d+) (.*)$')
    if owner == run and not early then return names[i] end
    if count + 0 < least then best, least = names[i], count + 0 end
  end
  return best
end

if #id == 47 then id = id .. choose_side() end
if redis.call('HSETNX', entries, id, '0 ' .. ARGV[3]) == 0 then return id end
if ARGV[7] ~= '' then
  redis.call('HSET', messages, id, ARGV[7])
else
  local side = string.sub(id, -3)
  local count = string.match(redis.call('HGET', sides, side) or '0', '^%d+')
  redis.call('HSET', sides, side, (count + 1) .. ' ' .. (early and '-' or run))
end
redis.call('HSET', tasks, ARGV[4], id)
for nonce in string.gmatch(ARGV[10], '%S+') do redis.call('HSET', tasks, '\n' .. nonce, id) end
redis.call('HSET', queues, ARGV[1], '')
if ARGV[5] ~= '' then set_due(id, ARGV[5]) end
if ARGV[6] ~= '' then redis.call('ZADD', claims, now + ARGV[6], id) end
if ARGV[8] ~= '' then redis.call('ZADD', taken, now + ARGV[8], id) else rest(id) end
return id
