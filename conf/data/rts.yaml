# The bundled game orders. Their held-out part is used only while `path` is rts.
path: rts
