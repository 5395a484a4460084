#!/bin/sh
# Usage: check-options.sh FILE
# Refuses the lines of an EnvironmentFile= that systemd would drop or misread, and then start anyway.
# A line may hold a secret, so only its number is printed.
LC_ALL=C exec awk '
function refuse(why) { print FILENAME ", line " FNR ": " why; status = 2 }
{ sub(/\r$/, "") }
/^(\357\273\277)?[ \t]*([#;]|$)/ { next }
/^(\377\376|\376\377)/ { refuse("save the file as UTF-8"); exit }
/^\357\273\277/ { refuse("save the file without a byte order mark"); next }
!/^[ \t]*[A-Za-z0-9_]+[ \t]*=/ { refuse("write NAME=value, with no `export` before it"); next }
/[ \t]#/ && !/=[ \t]*("[^"]*"|\047[^\047]*\047)[ \t]*$/ { refuse("give the comment a line of its own") }
END { exit status }' "$1" >&2
