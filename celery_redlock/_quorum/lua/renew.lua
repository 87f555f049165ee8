-- Extend a batch of leases, and put back those that this node lacks where that is safe.
--
-- KEYS[2..]  one lock key for each item
-- ARGV       ttl in ms, then for each item "<kind> <slot> <limit> <age> <owner>". Its kind is h or
--            f. Its age is the ms since it was last confirmed, or -1 to put it back only where it
--            finds room under the guard. A start that is granted and not made has the kind p,
--            and as its age the ms since it was asked for
-- Returns    a character for each item:
--            k  kept, or put back while the guard shut everyone else out
--            r  put back on an open node that has forgotten nothing since the confirmation
--            m  missing
local ttl = ARGV[1]
local open = tonumber(redis.call('HGET', state, 'open'))
if not open then return redis.error_reply('FLUSHED the marker is gone') end
clock()

-- A workflow and its steps share their slot. Their owners begin alike.
local function is_rival(row, owner)
  return row.kind ~= 'z' and string.sub(row.owner, 1, 12) ~= string.sub(owner, 1, 12)
end

local function rivals(rows, owner)
  local found = {}
  for _, row in ipairs(rows) do
    if is_rival(row, owner) then found[#found + 1] = row end
  end
  return found
end

-- A holder that a snapshot shows in the way of a live one has released its lock since.
local function displace_inherited(key, rows, slot, limit, owner)
  for index = #rows, 1, -1 do
    local row = rows[index]
    if (row.slot == slot or row.slot >= limit or slot >= row.limit) and is_rival(row, owner)
        and row.kind ~= 'w' and row.kind ~= 't' and is_inherited(row, birth(), ttl) then
      unset(key, row)
      table.remove(rows, index)
    end
  end
end

local records, results = {}, {}
for i = 2, #KEYS do
  local key = KEYS[i]
  local kind, slot, limit, age, owner = string.match(ARGV[i], '^(.) (%d+) (%d+) (%S+) (.*)$')
  slot, limit = slot + 0, limit + 0
  local rows = records[key] or load(key)
  local mine, index = find(rows, owner)
  local result = 'm'
  if mine and mine.slot ~= slot then  -- this node was outvoted on the slot
    unset(key, mine)
    table.remove(rows, index)
    mine = nil
  end
  if not mine and kind ~= 'p' and open > now and age ~= '-1' then
    displace_inherited(key, rows, slot, limit, owner)
  end
  if kind == 'p' then
    -- It is never put back: it may have been made since. A node that loses its data forgets it.
    redis.call('HDEL', state, '')
    if mine and mine.kind == 'p' then mine.deadline = now + ttl + math.ceil(mine.since / 1000) end
    if mine or birth() >= now - age then result = 'k' end
  elseif mine then
    if mine.kind ~= 'x' then
      -- After PEXPIRE or HDEL, even of nothing, Redis lets the script write when out of memory.
      if slot > 0 then
        redis.call('HDEL', state, '')
      elseif redis.call('PEXPIRE', key, ttl) == 0 then
        redis.call('SET', key, owner, 'PX', ttl)
      end
      mine.deadline, result = now + ttl, 'k'
      if mine.kind == 'r' or kind == 'f' then mine.kind = kind end
    end
  elseif (open > now or (age ~= '-1' and open <= now - age))
      and free_slot(rivals(rows, owner), limit, slot, true) == slot
      and (set(key, slot, owner, ttl) or not is_rival({owner = redis.call('GET', key)}, owner)) then
    for _, row in ipairs(rows) do
      if row.kind == 't' and row.slot == slot then row.kind = 'w' end
    end
    rows[#rows + 1] = {kind = 'r', deadline = now + ttl, since = now, slot = slot,
                       limit = limit, owner = owner}
    result = open > now and 'k' or 'r'
  end
  records[key], results[i - 1] = rows, result
end
for key, rows in pairs(records) do save(key, rows) end
return table.concat(results)
