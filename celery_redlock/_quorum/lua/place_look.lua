-- Read the first places of a sequence, and what the workers have reported.
--
-- ARGV     the sequence's digest; how many places; optionally the bounds that `members` takes
-- Returns  {{{nonce, ticket, ms since it was due, ms since it was seen, JSON}...}, the `reports`}
clock()
local found = {}
for i, each in ipairs(members(unpack(ARGV))) do
  local place = read(id_of(each))
  found[i] = {string.sub(each, 33), place.ticket, now - place.due, now - place.seen, place.text}
end
return {found, reports()}
