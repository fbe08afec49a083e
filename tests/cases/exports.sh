# shellcheck shell=bash
# Open MPI loads components into the global namespace, so a stray symbol could replace the program's.

# Each installed NAME.so exports exactly the names in the source tree's NAME.map.
exports_match_maps() {
    local libraries library name map
    mapfile -t libraries < <(find "$PREFIX" -type f -name '*.so*')
    ((${#libraries[@]})) || fail "no library under $PREFIX"
    for library in "${libraries[@]}"; do
        name=$(basename "${library%.so*}")
        map=$(find "$SRC/opal" "$SRC/ompi" "$SRC/contrib" -name "$name.map")
        [[ -f $map ]] || fail "there is not exactly one $name.map"
        cpp -P -w <(sed 's/#.*//' "$map") | tr -d ' \t\n' | sed -E 's/[^{;]*\{|\}[^;]*;|global://g' |
            tr ';' '\n' | grep -vxF 'local:*' | sort -u >listed
        nm -D --defined-only "$library" | awk '$2 != "A" { sub(/@.*/, "", $3); print $3 }' |
            sort -u >exported
        # A name that ends in * stands for all that begin so.
        sed -i -f <(sed -n 's/\(.*\)\*$/s,^\1.*,\1*,/p' listed) exported
        sort -u -o exported exported
        diff listed exported || fail "$name exports (>) other symbols than it lists (<)"
    done
}
test_case quick exports/match-maps exports_match_maps
