-- Shared by the scripts of one queue's backlog; it is put in front of each.
--
-- An entry's id is its key's digest (16 characters), its priority (3), since when it has waited
-- in µs (16), a random part (12) and its side queue (3). So ids sort in the order of their turns.
--
-- waiting   sorted set of the ids that rest, all with score 0
-- taken     sorted set of the ids that workers have, by when each goes back unless it is renewed
-- trying    hash: digest -> "<deadline> <id>" of the entry that is on its way to the lock
-- entries   hash: id -> "<due, or 0> <limit> <JSON>\n<key>"
-- keys      hash: digest -> "<how many rest> <since of the first> <its limit> <key>"
-- timers    sorted set of ids, by when each is taken whatever the turn
-- claims    sorted set of ids, by when each one's claim is to be prolonged
-- tasks     hash: task id -> id
-- messages  hash: id -> the message, where this Redis is the broker
-- sides     hash: side queue -> "<how many it has> <digest and priority of its last>"
-- queues    hash: the names of all queues that have a backlog
local waiting, taken, trying, entries, keys, timers, claims, tasks, messages, sides, queues =
    unpack(KEYS)
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local function parse(id)
  return string.match(redis.call('HGET', entries, id) or '', '^(%d+) (%d+) ([^\n]*)\n(.*)$')
end

local function first(digest)
  return redis.call('ZRANGEBYLEX', waiting, '[' .. digest, '(' .. digest .. '~', 'LIMIT', 0, 1)[1]
end

local function recount(id)
  local digest = string.sub(id, 1, 16)
  local head = first(digest)
  if not head then return redis.call('HDEL', keys, digest) end
  local _, limit, _, key = parse(head)
  local count = redis.call('ZLEXCOUNT', waiting, '[' .. digest, '(' .. digest .. '~')
  redis.call('HSET', keys, digest, table.concat({count, string.sub(head, 20, 35), limit, key}, ' '))
end

local function stop_trying(id)
  local digest = string.sub(id, 1, 16)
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
  recount(id)
end

local function set_due(id, ms)
  local entry = redis.call('HGET', entries, id)
  if entry then
    local due = ms == '' and '0' or string.format('%d', now + ms)
    redis.call('HSET', entries, id, due .. string.match(entry, '^%d+(.*)$'))
  end
end

