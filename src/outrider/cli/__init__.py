"""The `outrider` command. Modules import heavy packages inside their command, so help is quick."""
