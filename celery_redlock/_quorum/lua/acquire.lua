-- Take every key, or none.
--
-- KEYS[2..]  the keys
-- ARGV       owner; the caller's place in the line, or ''; the ttl in ms; then for each key its
--            limit, the slot to try first, and its terms as in `_quorum/rules.py`; then perhaps
--            the caller's lead in µs. The place "<channel> new" is behind that channel's backlog,
--            wherever that is in the line. A backlog's own place is followed by a newline and the
--            one key that it counts for
-- Returns    1                       granted, every slot being 0
--            {1, slot..., µs}        granted, to start after that long
--            {0, index, firm, owner} refused at that key. Firm is 1 if a running holder or a start
--                                    is the reason, and 2 if the workflow holds the key no more
--            {2, ms}                 the restart guard holds for that much longer
local owner, ttl = ARGV[1], ARGV[3]
local given, only_for = string.match(ARGV[2], '^([^\n]*)\n?(.*)$')
local behind, place = string.match(given, '^(.*) new$')
local fields = redis.call('HMGET', state, 'open', unpack(KEYS, 2))
if not fields[1] then return redis.error_reply('FLUSHED the marker is gone') end
clock()
local guard, delay = fields[1] - now, 0

-- No start is granted before the one that is a period earlier has been made.
local function lead_within(period)
  return math.min(ARGV[3 * #KEYS + 1] or 0, math.floor(period * 0.9))
end

-- Each kind returns the slot, or nil with `firm` and the owner that is in the way. Its last argument
-- is the <slot> of the caller's turn, if it has one.
local kinds = {}

function kinds.h(key, rows, limit, first, _, turn)
  local slot = free_slot(rows, limit, first)
  if slot and (limit ~= SHARED or turn) then return slot end
  local firm, lowest, born = 1, nil, not slot and birth()
  for _, row in ipairs(rows) do
    if slot then  -- a waiting writer holds back new readers
      if row.kind == 'w' and row.limit ~= SHARED and row.owner ~= place then return nil end
    elseif row.kind ~= 'w' and row.kind ~= 'k' then
      if row.kind ~= 'h' or is_inherited(row, born, ttl) then firm = 0 end
      if not lowest or row.slot < lowest.slot then lowest = row end
    end
  end
  return slot, lowest and firm, lowest and lowest.owner
end

function kinds.r(key, rows, limit, first, period, turn)
  local lead = math.min(turn or 0, lead_within(period))  -- the turn's may be another task's
  local number, wait, starter = next_start(key, rows, limit, first, lead)
  if not number and first > 0 then number, wait, starter = next_start(key, rows, limit, 0, lead) end
  if number then delay = math.max(delay, wait) end
  return number, starter and 1, starter
end

function kinds.o(_, rows, _, _, ticket)
  -- A backlog that is older than the server may have calls whose places it has forgotten.
  local forgotten = math.min(birth() * 1000, ticket)
  for _, row in ipairs(rows) do
    if row.kind ~= 'g' and row.owner ~= place and row.since + 0 < forgotten then return nil end
  end
  return is_first(rows, ticket) and 0 or nil
end

function kinds.s(_, rows, _, _, workflow)
  for _, row in ipairs(rows) do
    -- After a wipe only the lease of a running step is put back. Its owner names the workflow.
    if string.find('khrf', row.kind)
        and string.find(string.match(row.owner, '^%S*'), string.sub(workflow, 13), 13, true)
    then return row.slot end
  end
  return nil, 2
end

local records, slots, plain = {}, {1}, true
for i = 2, #KEYS do
  local key, rows, limit, terms = KEYS[i], parse(fields[i]), ARGV[3 * i - 2] + 0, ARGV[3 * i]
  local kind = string.sub(terms, 1, 1)
  place = (only_for == '' or only_for == key) and given or ''
  local mine = find(rows, owner)  -- the same request, sent again
  local waiter, index = find(rows, behind and behind .. ' 0' or place)
  local turn, revised = waiter and waiter.kind == 't' and waiter.slot, false
  if waiter and is_backlog(waiter.owner) then
    -- An attempt knows the limit as it is now. The backlog's calls knew it when they were stored.
    if limit ~= waiter.limit and kind ~= 's'
        and (not behind or (waiter.limit < limit and limit ~= SHARED)) then
      waiter.limit, waiter.tail, revised = limit, nil, true
    end
    if kind == 'r' and not behind then
      waiter.slot, waiter.tail = lead_within(string.sub(terms, 2)), nil
    end
    if not behind then waiter.kind, waiter.deadline = 'w', now + BACKLOG_MS end  -- for its next
  elseif waiter then
    table.remove(rows, index)
  end
  local slot, firm, other = mine and mine.slot
  if mine and kind == 'r' then  -- its first answer had at most this
    delay = math.max(delay, AHEAD + lead_within(mine.since))
  elseif not mine then
    slot, firm, other =
        kinds[kind](key, rows, limit, ARGV[3 * i - 1] + 0, string.sub(terms, 2), turn)
    if behind and waiter and (kind == 'h' or kind == 'r') then slot = nil end
  end
  if not slot then
    -- A turn that is of no use, as under a pause, must not be announced again and again.
    if revised or (turn and not behind) then save(key, rows) end
    return firm == 2 and guard > 0 and {2, guard} or {0, i - 2, firm or 0, other or ''}
  end
  records[i], slots[i], plain = not mine and kind ~= 'o' and rows, slot, plain and slot == 0
end
if guard > 0 then return {2, guard} end

for i = 2, #KEYS do
  local rows, kind = records[i], string.sub(ARGV[3 * i], 1, 1)
  if rows then
    local row = {kind = 'h', deadline = now + ttl, since = now, slot = slots[i],
                 limit = ARGV[3 * i - 2], owner = owner}
    if kind == 'r' then
      row.kind, row.since = 'p', string.sub(ARGV[3 * i], 2)
      row.deadline = row.deadline + math.ceil(row.since / 1000)
    elseif kind == 'h' and not set(KEYS[i], slots[i], owner, ttl) then
      return {0, i - 2, 0, ''}
    end
    rows[#rows + 1] = row
    save(KEYS[i], rows)
  end
end
slots[#slots + 1] = delay
return plain and 1 or slots
