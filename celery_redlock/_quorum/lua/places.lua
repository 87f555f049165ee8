-- Shared by the scripts that touch places; it follows `turns.lua`.
--
-- A place stands for one message in one sequence: a key's ordered calls, or a workflow's steps. Its
-- id is the sequence's digest (16 characters) and the message's nonce.
--
-- sequences  sorted set of "<digest><ticket, 16 digits><nonce>", all with score 0
-- places     hash: id -> "<ticket> <due ms> <last seen ms> <missing since ms, or 0>
--            <sent ms, or 0 unless it joined its queue's end just then> <JSON>".
--            A workflow's own place has as "sent" when its copies were last compared
-- checks     sorted set of "<digest><the sequence's key>", by when its first place is looked for
-- ended      sorted set of the ids that must not come back, and "<digest><ticket>" of skipped calls.
--            "copied <id>" keeps out only a copy from other nodes, and "awaited <id>" is for `hasten`
-- workers    hash: "worker <name>" -> "<until ms> <has read all up to ms> <JSON of its queues>",
--                  "left <JSON of queues>" -> the same, for the last worker to have left those,
--                  "route <route>" -> "<until ms> <sent ms of the latest message that came by it>",
--                  "returned" -> "<until ms> <when messages of any queue may last have gone back to it>".
--            A worker's messages count as gone back at its "until", and its field stays an hour longer
local sequences, places, checks, ended, workers = unpack(KEYS, 2)
-- A place is looked for once nothing has been heard of it for this long.
local QUIET_MS, HOUR_MS, DAY_MS = 2000, 3600000, 86400000

local function digits(ticket)
  return string.format('%016.0f', ticket)
end

local function member(id, ticket)
  return string.sub(id, 1, 16) .. digits(ticket) .. string.sub(id, 17)
end

local function id_of(member)
  return string.sub(member, 1, 16) .. string.sub(member, 33)
end

-- The bounds are optional, and are members less their digest.
local function members(id, count, after, up_to)
  local digest = string.sub(id, 1, 16)
  return redis.call('ZRANGEBYLEX', sequences, '(' .. digest .. (after or ''),
                    '[' .. digest .. (up_to or '~'), 'LIMIT', 0, count)
end

local function read(id)
  local ticket, due, seen, missing, sent, text =
      string.match(redis.call('HGET', places, id) or '', '^(%d+) (%d+) (%d+) (%d+) (%d+) (.*)$')
  return ticket and {ticket = ticket, due = due + 0, seen = seen + 0, missing = missing + 0,
                     sent = sent + 0, text = text}
end

local function write(id, place)
  redis.call('HSET', places, id,
             table.concat({place.ticket, place.due, place.seen, place.missing, place.sent,
                           place.text}, ' '))
end

local function check_in(key, id, ms, sooner_only)
  local name = string.sub(id, 1, 16) .. key
  local planned = sooner_only and tonumber(redis.call('ZSCORE', checks, name))
  if not planned or planned > now + ms then redis.call('ZADD', checks, now + ms, name) end
end

-- Call after a change, with the member that was first before it. The key's record gets the first
-- ticket, so that taking a lock and giving turns need no other key.
local function advance(key, id, was)
  local first = members(id, 1)[1]
  if first == was then return end
  if first then
    check_in(key, id, QUIET_MS + 1000)
  else
    redis.call('ZREM', checks, string.sub(id, 1, 16) .. key)
  end
  if kind_of(key) ~= 'order' then return end
  local rows = {first and {kind = 'g', deadline = now + FOR_EVER, since = string.sub(first, 17, 32),
                           slot = 0, limit = 0, owner = '-'} or nil}
  for _, row in ipairs(load(key)) do
    if row.kind ~= 'g' then rows[#rows + 1] = row end
  end
  offer(key, rows)
  save(key, rows)
end

-- Add a place, or note that its message has been seen. Returns it, unless it has ended.
local function put(key, id, ticket, text, delay, queued)
  ticket = digits(ticket)
  local place = read(id)
  if not place and (redis.call('ZSCORE', ended, id)
                    or redis.call('ZSCORE', ended, string.sub(id, 1, 16) .. ticket)) then
    return nil
  end
  if not place or place.ticket ~= ticket then
    local was = members(id, 1)[1]
    if place then redis.call('ZREM', sequences, member(id, place.ticket)) end
    redis.call('ZADD', sequences, 0, member(id, ticket))
    advance(key, id, was)
  end
  place = {ticket = ticket, due = place and place.due or now + delay, seen = now, missing = 0,
           sent = place and place.sent or queued and now or 0, text = text}
  write(id, place)
  return place
end

local function remove(key, id)
  local place = read(id)
  if not place then return end
  local was = members(id, 1)[1]
  redis.call('HDEL', places, id)
  redis.call('ZREM', sequences, member(id, place.ticket))
  advance(key, id, was)
end

local function last_at_least(key, ms)
  if redis.call('PTTL', key) < ms then redis.call('PEXPIRE', key, ms) end
end

local function bury(id, ms)
  redis.call('ZREMRANGEBYSCORE', ended, '-inf', now)
  redis.call('ZADD', ended, now + ms, id)
  last_at_least(ended, ms)
end

-- Have the first place looked for soon, if it holds this one back. A call with several places waits
-- in the line of only one, so the others need a sign that somebody is behind them.
local function hasten(key, id, ticket, has_several)
  local first = members(id, 1)[1]
  if first == member(id, ticket) then return end
  check_in(key, id, QUIET_MS, true)
  if first and has_several then bury('awaited ' .. id_of(first), 60000) end
end

local function is_older_than_the_server(ticket)
  return ticket + 0 < birth() * 1000
end

local function last_return()
  return string.match(redis.call('HGET', workers, 'returned') or '0', '%d+$') + 0
end

-- Sweep `workers`, and give each field as {field, ms since its moment, ms to its "until", JSON}.
local function reports()
  local fields, found = redis.call('HGETALL', workers), {}
  for i = 1, #fields, 2 do
    local lasts, moment, queues = string.match(fields[i + 1], '^(%d+) (%d+) ?(.*)$')
    if lasts + (queues ~= '' and HOUR_MS or 0) >= now then
      found[#found + 1] = {fields[i], now - moment, lasts - now, queues}
    else
      redis.call('HDEL', workers, fields[i])
      if queues ~= '' and lasts + 0 > last_return() then
        redis.call('HSET', workers, 'returned', (now + DAY_MS) .. ' ' .. lasts)
      end
    end
  end
  return found
end
