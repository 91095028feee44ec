# Definitions that jaq lacks, or in which it departs from jq. Each replaces jaq's of the same name and arity.

def now: $now;

def isboolean: type == "boolean";
def isnumber: type == "number";
def isstring: type == "string";
def isarray: type == "array";
def isobject: type == "object";
def toarray: if isarray then . else [.] end;

def in(container): . as $key | container | has($key);
def inside(whole): . as $part | whole | contains($part);
def index($part): indices($part) | first;
def rindex($part): indices($part) | last;
def IN(choices): . as $value | any(choices; . == $value);
def IN(values; choices): any(values | IN(choices); .);
def INDEX(rows; key): reduce rows as $row ({}; . + {($row | key | tostring): $row});
def INDEX(key): INDEX(.[]; key);

def reverse: if isstring then explode | reverse_ | implode else . // [] | reverse_ end;
def transpose: [range(map(length) | max // 0) as $column | map(.[$column])];
def flatten($levels): [.[] | if isarray and $levels > 0 then flatten($levels - 1)[] end];
def flatten: flatten(infinite);
def combinations: if length == 0 then [] else .[0][] as $head | [$head] + (.[1:] | combinations) end;

def leaf_paths: paths(scalars);
def del(f): delpaths([path(f)]);
def pick(f): . as $whole | reduce path(f) as $path (null; setpath($path; $whole | getpath($path)));
def from_entries:
  reduce .[] as $entry ({}; . + ($entry | {
    (.key // .name // .Key // .Name // .k | tostring): (if has("value") then .value elif has("v") then .v else .Value end)
  }));

def ltrimstr($prefix): if isstring and ($prefix | isstring) then ltrimstr_($prefix) end;
def rtrimstr($suffix): if isstring and ($suffix | isstring) then rtrimstr_($suffix) end;
def trimstr($affix): ltrimstr($affix) | rtrimstr($affix);
def toboolean: if isboolean then . elif . == "true" or . == "false" then . == "true" else error("cannot read \(brief_) as a boolean") end;
def strftime($format): if ($format | length) > 1024 then error("the time format goes past the limit of 1024 characters") else strftime_($format) end;

def named_: reduce (.[] | select(.name)) as $group ({}; . + {($group.name): $group.string});
def match($regex; $flags): pieces_($regex; $flags)[] | arrays | (.[0] | {offset, length, string}) + {captures: .[1:]};
def capture($regex; $flags): pieces_($regex; $flags)[] | arrays | named_;
def scan($regex; $flags): pieces_($regex; "g" + $flags)[] | arrays | map(.string) | if length > 1 then .[1:] else .[0] end;
def split($regex; $flags): pieces_($regex; "g" + $flags) | map(strings);
def sub($regex; replacement; $flags):
  reduce pieces_($regex; $flags)[] as $piece (""; . + ($piece | if isarray then named_ | replacement end));

def replace_($old; $new): split($old) | join($new);
def @json: tojson;
def @html: tostring | replace_("&"; "&amp;") | replace_("<"; "&lt;") | replace_(">"; "&gt;") | replace_("'"; "&#39;") | replace_("\""; "&quot;");
def @csv: map(if isstring then "\"" + replace_("\""; "\"\"") + "\"" end) | join(",");
def @tsv: map(if isstring then replace_("\\"; "\\\\") | replace_("\t"; "\\t") | replace_("\n"; "\\n") | replace_("\r"; "\\r") end) | join("\t");
