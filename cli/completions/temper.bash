# shellcheck shell=bash
# The program lists its own commands and flags. Anything else is completed as a file's name.
_temper() {
  local program=${1/#\~/$HOME} word=${COMP_WORDS[COMP_CWORD]} names=
  if ((COMP_CWORD == 1)); then
    names=$("$program" names)
  elif [[ $word == -* ]]; then
    names=$("$program" names "${COMP_WORDS[1]}")
  fi
  mapfile -t COMPREPLY < <(compgen -W "$names" -- "$word")
}
complete -o default -F _temper temper
