# shellcheck shell=bash disable=SC2154 # the variables come from /run/guest/settings
# A guest's network. Rail R of host H is 10.1.R.H, or fd00:R::H; behind a router it is 10.H.R.H.

load_modules() {
    local module file
    for module in "$@"; do
        while read -r file; do
            file=${file%.ko}
            [[ -d /sys/module/${file//-/_} ]] || /run/guest/busybox insmod "$kernel/modules/$file.ko"
        done <"$kernel/modules/$module.order"
    done
}

# address_rail RAIL: also restores the route, which goes when a link does.
address_rail() {
    local rail=$1
    case $network in
    ipv4) ip address replace "10.1.$rail.$host/24" dev "rail$rail" ;;
    one-subnet) ip address replace "10.1.0.$((rail * 10 + host))/24" dev "rail$rail" ;;
    ipv6) ip address replace "fd00:$rail::$host/64" dev "rail$rail" nodad ;;
    routed)
        ip address replace "10.$host.$rail.$host/24" dev "rail$rail"
        ip route replace "10.$((3 - host)).$rail.0/24" via "10.$host.$rail.254"
        ;;
    esac
}

# The router is a network namespace in host2, between its real interface and its rail.
add_router() {
    local rail=$1 wire=$2
    [[ -e /run/netns/router ]] || ip netns add router
    ip link set "$wire" netns router
    ip link add "rail$rail" type veth peer name "inner$rail" netns router
    ip -n router -batch - <<END
address add 10.1.$rail.254/24 dev $wire
address add 10.2.$rail.254/24 dev inner$rail
link set $wire mtu 9000 up
link set inner$rail mtu 9000 up
END
    ip netns exec router sh -c 'echo 1 >/proc/sys/net/ipv4/ip_forward'
}

add_rail() {
    local rail=$1 wire=eth$(($1 + 1))
    if ((hosts == 1)); then
        ip link add "rail$rail" address "52:54:00:00:0$((rail + 1)):01" type dummy
    elif [[ $network == routed && $host == 2 ]]; then
        add_router "$rail" "$wire"
    else
        ip link set "$wire" name "rail$rail"
    fi
    ip link set "rail$rail" mtu "$mtu" up
    address_rail "$rail"
    rdma link add "$device$rail" type "$device" netdev "rail$rail"
}

set_up_network() {
    local rail
    echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad
    echo 1 >/proc/sys/net/ipv6/conf/all/keep_addr_on_down
    echo "host$host" >/proc/sys/kernel/hostname
    rm -f /etc/hosts /etc/resolv.conf
    printf '%s\n' '127.0.0.1 localhost' '10.0.0.1 host1' '10.0.0.2 host2' >/etc/hosts
    ip link set lo up
    if ((hosts == 1)); then ip link add control type dummy; else ip link set eth0 name control; fi
    ip address add "10.0.0.$host/24" dev control
    ip link set control up
    for ((rail = 0; rail < rails; rail++)); do add_rail "$rail"; done
}
