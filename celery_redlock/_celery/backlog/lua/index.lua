-- Shared by the scripts of one queue's backlog; it is put in front of each.
--
-- Calls that need the same keys are a group. A group waits for one key: the one that refused its
-- first call. So no message ever moves, and none is held back by a key that it does not need.
--
-- An entry's id is its group's digest (16 characters), its priority (3), since when it has waited
-- in µs (16), a random part (12) and its side queue (3). So ids sort in the order of their turns.
--
-- waiting   sorted set of the ids that rest, all with score 0
-- taken     sorted set of the ids that workers have, by when each goes back unless it is renewed
-- trying    hash: key's digest -> "<deadline> <id>" of the entry on its way to it; id -> the digest
-- entries   hash: id -> "<due, or 0> <limit> <JSON>\n<digest><key>" of the key that refused it
-- keys      hash: key's digest -> "<how many rest> <since of the first> <its limit> <key>"
-- groups    hash: group's digest -> "<its front> <how many rest> <last served µs> <limit> <key>"
-- fronts    sorted set of "<key's digest><priority><µs><group's digest>", all with score 0
-- timers    sorted set of ids, by when each is taken whatever the turn
-- claims    sorted set of ids, by when each one's claim is to be prolonged
-- tasks     hash: task id -> id, and "\n<nonce of a place>" -> id
-- messages  hash: id -> the message, where this Redis is the broker
-- sides     hash: side queue -> "<how many it has> <group and priority of its last>"
-- searches  hash: side queue -> "<deadline> <who searches it>"; "repaired <side queue>" -> the ms
--           before which it is not repaired again
-- queues    hash: the names of all queues that have a backlog
local waiting, taken, trying, entries, keys, groups, fronts, timers, claims, tasks, messages, sides, searches, queues =
    unpack(KEYS)
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local function parse(id)
  return string.match(redis.call('HGET', entries, id) or '', '^(%d+) (%d+) ([^\n]*)\n(.*)$')
end

local function searcher_of(side)
  local deadline, name = string.match(redis.call('HGET', searches, side) or '0 ', '^(%d+) (.*)$')
  return deadline + 0 > now and name
end

local function first(set, digest)
  return redis.call('ZRANGEBYLEX', set, '[' .. digest, '(' .. digest .. '~', 'LIMIT', 0, 1)[1]
end

local function group_of(digest)
  return string.match(redis.call('HGET', groups, digest) or '', '^(%S+) (%d+) (%d+) (%d+) (.*)$')
end

local function recount(digest, change)
  local front = first(fronts, digest)
  if not front then return redis.call('HDEL', keys, digest) end
  local _, _, _, limit, key = group_of(string.sub(front, -16))
  local since = string.sub(first(waiting, string.sub(front, -16)), 20, 35)
  local count = string.match(redis.call('HGET', keys, digest) or '0', '^%d+') + change
  redis.call('HSET', keys, digest, table.concat({count, since, limit, key}, ' '))
end

-- Bring an entry's group up to date after it has come to rest or left. Returns its key's digest.
local function regroup(id, served_now)
  local group = string.sub(id, 1, 16)
  local front, was, served, limit, key = group_of(group)
  local old, head, new, count = front and string.sub(front, 1, 16), first(waiting, group), nil, 0
  if front then redis.call('ZREM', fronts, front) end
  if head then
    local _, own_limit, _, own_key = parse(head)
    new = old
    if not front or head == id or string.sub(own_key, 17) == key then
      new, key, limit = string.sub(own_key, 1, 16), string.sub(own_key, 17), own_limit
    end
    -- Groups take turns, except where tickets give the order.
    served = served_now and string.format('%.0f', time[1] * 1000000 + time[2]) or served or '0'
    local since = string.sub(head, 20, 35)
    if limit ~= '0' and served + 0 > since + 0 then since = served end
    front = new .. string.sub(head, 17, 19) .. since .. group
    count = redis.call('ZLEXCOUNT', waiting, '[' .. group, '(' .. group .. '~')
    redis.call('ZADD', fronts, 0, front)
    redis.call('HSET', groups, group, table.concat({front, count, served, limit, key}, ' '))
  else
    redis.call('HDEL', groups, group)
  end
  if old and old ~= new then recount(old, -was) end
  if new then recount(new, count - (old == new and was or 0)) end
  return new
end

local function stop_trying(id)
  local digest = redis.call('HGET', trying, id)
  if not digest then return end
  redis.call('HDEL', trying, id)
  if string.match(redis.call('HGET', trying, digest) or '', ' (.*)') == id then
    redis.call('HDEL', trying, digest)
  end
end

local function rest(id)
  redis.call('ZREM', taken, id)
  stop_trying(id)
  local due = parse(id)
  if not due then return end
  redis.call('ZADD', waiting, 0, id)
  if due ~= '0' then redis.call('ZADD', timers, due, id) end
  return regroup(id)
end

local function set_due(id, ms)
  local entry = redis.call('HGET', entries, id)
  if entry then
    local due = ms == '' and '0' or string.format('%.0f', now + ms)
    redis.call('HSET', entries, id, due .. string.match(entry, '^%d+(.*)$'))
  end
end

