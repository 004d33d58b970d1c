#!/bin/sh
# Three greenhouses encrypt their hourly readings. An edge box adds them up and scores each hour,
# with no key. Only the owner reads the result. Each party has a folder, and sees only that.
set -eu

work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
cd "$work"
mkdir owner sensors edge

echo "== The owner makes a key, and hands out its public half"
pcmm keygen -o owner/key.pem
cp owner/key.pub.pem sensors/

echo "== The sensors encrypt. Each column has its own unit and range"
cat >sensors/north.csv <<END
heat_kwh,water_l,door_openings
12.5,340.2,4
14.25,410,0
9.75,1205.5,11
END
cat >sensors/south.csv <<END
Südhaus
heat_kwh;water_l;door_openings
8,5;120,4;2
7,125;98;1
6;2210,3;7
END
cat >sensors/east.csv <<END
20,500,3
22,480,2
19,530,5
END
for house in north south east; do
    pcmm encrypt "sensors/$house.csv" --key sensors/key.pub.pem --max-abs 50,5000,100 \
        -o "edge/$house.enc"
done

echo "== The edge box sums the houses, and scores each hour: its cost, and its heat loss"
cat >edge/weights.csv <<END
heat_kwh,water_l,door_openings
0.28,0.004,0
0.1,0,0.35
END
pcmm apply edge/weights.csv edge/north.enc edge/south.enc edge/east.enc --sum files \
    -o owner/scores.enc

echo "== The owner reads the scores"
pcmm decrypt owner/scores.enc --key owner/key.pem
